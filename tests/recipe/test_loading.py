import copy
import dataclasses
import pickle

import jsonschema
import pytest
import yaml
from omegaconf import OmegaConf

import varlen
from varlen.recipe.shipped import shipped_names, shipped_text

TEXT = """\
# 用户's recipe
fields:
  a:
    kind: text
    length: {source: noise, max: 8}
  b:
    kind: array
    length:
      source: noise
      max: ${fields.a.length.max}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "我的 recipe.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return varlen.load_recipe(path, overrides)

    return load


def test_every_form_gives_the_same_recipe(load):
    recipe = load(TEXT)
    data = yaml.safe_load(TEXT)
    before = copy.deepcopy(data)
    hydra = OmegaConf.create({"width": 8, "data": yaml.safe_load(TEXT.replace("${fields.a.length.max}", "${width}"))})
    for form in (data, OmegaConf.create(data), hydra.data, recipe, recipe.to_dict()):
        assert varlen.load_recipe(form) == recipe
    assert data == before
    assert (recipe.version, recipe.fields["b"].length.max) == (1, 8)


def test_a_recipe_is_frozen_and_pickles(load):
    recipe = load(TEXT)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.fields["a"].length.max = 3
    with pytest.raises(TypeError):
        recipe.fields["c"] = recipe.fields["a"]
    assert {pickle.loads(pickle.dumps(recipe))} == {recipe}


def test_overrides_come_before_references(load):
    recipe = load(TEXT, "fields.a.length.max=48", "seed=3", "fields.a.pad={side: left}")
    assert (recipe.fields["b"].length.max, recipe.seed, recipe.fields["a"].pad.side) == (48, 3, "left")
    assert list(varlen.load_recipe(recipe, ["fields.b=null"]).fields) == ["a"]
    changed = varlen.load_recipe("instruct", ["fields.input_ids.parts.1.template=' ${}'"])
    assert changed.fields["input_ids"].parts[1].template == " ${}"


@pytest.mark.parametrize("override", ["seed", "=3", "fields.a.lenght.max=3", "seed=${oc.env:HOME}", "seed=[1", 3])
def test_a_bad_override_is_refused(load, override):
    with pytest.raises(varlen.RecipeError):
        load(TEXT, override)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(load, encoding, newline):
    assert load(f"---\n{TEXT}\n\n".replace("\n", newline).encode(encoding)) == load(TEXT)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: 1\nseed:\xa01\nfields: {}\n".encode(), "line .*no-break space"),
        (TEXT.encode("gbk"), "line 1: the encoding"),
        (TEXT + "  a: {kind: label}\n", "line 11: .*duplicate key 'a'"),
        (TEXT.replace("    kind: text", "\tkind: text"), "line 4: .*no tab"),
        (TEXT + "seed: !!python/object/apply:os.getpid []\n", "line 11: .*the YAML tag"),
        (TEXT + "seed: ${oc.env:HOME}\n", "seed: .* no resolver"),
        (TEXT + "seed: ${fields.${oc.env:HOME}}\n", "no resolver"),
        (TEXT + "seed: ${nowhere}\n", "seed: .*nowhere"),
        (TEXT + "seed: ${seed}\n", "lead back"),
        ("a: {x: '${b}'}\nb: {y: '${a}'}", "a.x.y: .*lead back"),
        (TEXT + "seed: ???\n", "seed: Missing"),
        (TEXT + "---\nseed: 1\n", "a second YAML document"),
        ("fields: &a {x: *a}", "recursive"),
        ("fields: {x: [}", "line 1: not valid YAML"),
        ("", "is empty"),
        ("- 1", "expected a mapping"),
    ],
)
def test_an_unclear_file_is_refused(load, text, words):
    with pytest.raises(varlen.RecipeError, match=words):
        load(text)


def test_literal_text_keeps_its_spelling(load):
    recipe = load(
        """
        fields:
          on: {kind: label, classes: [no, yes, 010, 1.50, null, "${x}", "???"]}
          again: {kind: label, classes: "${fields.on.classes}"}
          digits: {kind: text, tokenizer: {alphabet: 0123456789}, length: {max: 010}}
          price: {kind: text, tokenizer: bytes, parts: [{key: p, template: "Price: ${} ${oc.env:HOME}"}]}
        """
    )
    for loaded in (recipe, varlen.load_recipe(recipe, ["seed=1"]), varlen.load_recipe(recipe.to_dict())):
        fields = loaded.fields
        assert fields["on"].classes == fields["again"].classes == ("no", "yes", "010", "1.50", "null", "${x}", "???")
        assert (fields["digits"].tokenizer.alphabet, fields["digits"].length.max) == ("0123456789", 10)
        assert fields["price"].parts[0].template == "Price: ${} ${oc.env:HOME}"


def test_quoted_question_marks_are_text(load):
    assert load('fields: {x: {kind: text, key: "???"}}', "seed=1").fields["x"].key == "???"


def test_anchors_merge(load):
    recipe = load("fields:\n  a: &base {kind: text, dtype: int32}\n  b: {<<: *base, dtype: int16}\n")
    assert [(field.kind, field.dtype) for field in recipe.fields.values()] == [("text", "int32"), ("text", "int16")]


def test_a_dict_config_is_resolved_as_its_owner_set_it_up(monkeypatch):
    monkeypatch.setenv("COLUMN", "body")
    config = OmegaConf.create({"fields": {"x": {"kind": "text", "key": "${oc.env:COLUMN}"}}})
    assert varlen.load_recipe(config).fields["x"].key == "body"


def bomb(item):
    return "a0: [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([item(n - 1)] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        pytest.param(bomb(lambda n: f"*a{n}" if n else "x"), "NODES", id="aliases"),
        pytest.param(bomb(lambda n: f'"${{a{n}}}"'), "NODES", id="references"),
        pytest.param("a0: x\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 9}\n" for n in range(11)), "NODES", id="texts"),
        pytest.param("[" * 5000, "DEPTH", id="nesting"),
        pytest.param(TEXT + "#" * (1 << 20), "BYTES", id="size"),
    ],
)
def test_limits(load, text, variable):
    with pytest.raises(varlen.RecipeError, match=f"VARLEN_MAX_RECIPE_{variable}"):
        load(text)


def test_a_limit_can_be_raised(load, monkeypatch):
    monkeypatch.setenv("VARLEN_MAX_RECIPE_BYTES", str(2 << 20))
    assert load(TEXT + "#" * (1 << 20)) == load(TEXT)


@pytest.mark.parametrize("value", ["-5", "0", "1e6", "many"])
def test_a_limit_that_is_no_count_is_named(load, monkeypatch, value):
    monkeypatch.setenv("VARLEN_MAX_RECIPE_BYTES", value)
    with pytest.raises(varlen.VarlenError, match=f"VARLEN_MAX_RECIPE_BYTES is '{value}'"):
        load(TEXT)


def test_merges_of_merges_stay_small(load):
    merges = "".join(f"  a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 30))
    assert len(load("fields:\n  a0: &a0 {kind: label}\n" + merges).fields) == 30


def test_the_language_no_is_norwegian():
    recipe = varlen.load_recipe("whisper", ["fields.labels.tokenizer.options.language=no"])
    assert recipe.fields["labels"].tokenizer.options["language"] == "no"


def test_an_unknown_name_offers_the_nearest():
    with pytest.raises(varlen.RecipeError, match="Did you mean 'tagging'"):
        varlen.load_recipe("taging")


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_recipes_load_and_meet_the_json_schema(name):
    jsonschema.validate(yaml.safe_load(shipped_text(name)), varlen.recipe_schema())
    for field in varlen.load_recipe(name).fields.values():
        assert not (field.kind == "text" and field.length.chosen == "crop") or field.length.anchor == "head"


@pytest.mark.parametrize("field", [{"kind": "txet"}, {"kind": "text", "lenght": {}}, {"kind": "text", "axis": "a"}])
def test_the_json_schema_refuses_mistakes(field):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"fields": {"x": field}}, varlen.recipe_schema())
