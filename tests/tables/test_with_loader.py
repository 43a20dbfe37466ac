import numpy as np
import pytest
import soundfile

from tests.tables.files import save
from varlen import SampleError
from varlen.io.tables import DataFile
from varlen.loading import build_loader, measure

FIELDS = {"wav": {"kind": "audio"}, "text": {"kind": "text", "tokenizer": "bytes"}}


def test_the_loader_takes_the_files_folder_and_types_its_columns_by_the_recipe(tmp_path):
    path = save(tmp_path, "数据 1/d.csv", "WAV;Text \n.\\a b.wav;42\na b.wav;7\n")
    soundfile.write(path.parent / "a b.wav", np.zeros(50), 16000)
    [batch] = build_loader({"fields": FIELDS, "batching": {"batch_size": 2}}, DataFile(path), train=False)
    assert (batch["wav"].shape, batch["text"].tolist()) == ((2, 50), [[52, 50], [55, 0]])


def test_on_error_decides_about_a_bad_line(tmp_path):
    data = DataFile(save(tmp_path, "d.jsonl", '{"text": "a"}\n{oops\n{"text": "b"}\n'))
    recipe = {"fields": {"text": FIELDS["text"]}, "batching": {"batch_size": 2}}
    with pytest.raises(SampleError, match="line 2"):
        measure(recipe, data)
    loader = build_loader(recipe | {"on_error": "reject"}, data)
    assert [sorted(batch.indices) for batch in loader] == [[0, 2]]
    assert loader.stats().reasons == {"corrupt_file": 1}
