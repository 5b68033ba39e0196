"""Real tiny models that recite a text, so that a test can choose what is sampled."""

import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WIDTH = 64


def marked_tokenizer(template, text="", eos="<EOS>"):
    """A token for each byte, and for each mark, such as <|end|>, in the template or the text."""
    vocab = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    marks = sorted(set(re.findall(r"<[^<>\s='{+]{1,40}>|\[/?[A-Z_]+\]", template + text)))
    core.add_special_tokens(["<BOS>", eos, *(mark for mark in marks if "|" in mark)])
    core.add_tokens([mark for mark in marks if core.token_to_id(mark) is None])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<BOS>", eos_token=eos, chat_template=template
    )


def reciter(tokenizer, text, stops=()):
    """It reads only its position, and predicts the token that the text has at the next one."""
    ids = tokenizer.encode(text, add_special_tokens=False)[1:] + [tokenizer.eos_token_id] * 600
    ends = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stops))]
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=len(ids), n_embd=WIDTH, n_layer=1)
    config.update({"n_head": 1, "n_inner": 4, "tie_word_embeddings": False})
    config.update({"eos_token_id": ends, "bos_token_id": None})
    model = GPT2LMHeadModel(config).eval()
    codes = torch.randn(len(tokenizer), WIDTH, generator=torch.Generator().manual_seed(0)).sign()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "ln_f" not in name:
                weight.zero_()
        model.transformer.wpe.weight.copy_(codes[ids])
        model.lm_head.weight.copy_(4 * codes)
    return model


def save_reciter(folder, template, text, stops=(), eos="<EOS>"):
    tokenizer = marked_tokenizer(template, text, eos)
    reciter(tokenizer, text, stops).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
