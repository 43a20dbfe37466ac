"""Small real tokenizers in the styles of BERT, RoBERTa, GPT-2 and a chat model, built without a download."""

import functools

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from varlen.features.tokenizers import open_tokenizer

CORPUS = ["the cat sat on a mat and I said hello, it is Q: A: user assistant system token un ably 42 ?"] * 3
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def wordpiece():
    words = sorted(set(CORPUS[0].replace(",", " , ").replace(":", " : ").split()))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, "##believ", "##ably", "##iz", "##ation"]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(pieces[:5])
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _byte_level(specials):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def roberta():
    tokenizer = _byte_level(["<s>", "<pad>", "</s>", "<mask>"])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def gpt():
    """No pad token and no template: one token is pad, BOS and EOS."""
    return _byte_level(["<|endoftext|>"])


def chatty(template=CHAT_TEMPLATE):
    from transformers import PreTrainedTokenizerFast

    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    backend = _byte_level(["<pad>", "<mask>", "<s>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def chatml():
    """No BOS, and a line break behind each turn's EOS."""
    return chatty(CHAT_TEMPLATE.replace("{{ bos_token }}", "").replace("{{ eos_token }}", "{{ eos_token + '\\n' }}"))


@functools.cache
def ready(name):
    builders = {build.__name__: build for build in (wordpiece, roberta, gpt, chatty, chatml)}
    return open_tokenizer(builders[name](), name)
