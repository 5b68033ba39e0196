"""Tiny random models with a tokenizer of their own, and configs and batches for them."""

import json

import numpy as np
import torch
import transformers
from support.multimodal import MULTIMODAL, make_multimodal
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from glassloop import load_config
from glassloop.trajectory import Grade, Group, Problem, Trajectory

BOS, EOS, END = 256, 257, 258
VOCAB = 259
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ mood }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough that the context matters
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "tie_word_embeddings": True,
}
KINDS = {
    "llama": ("llama", {"attention_dropout": 0.1}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "plain_qwen2": ("qwen2", {}),  # vLLM refuses a window in only some of its layers
    "qwen3": ("qwen3", {}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "delta_net": (
        "qwen3_next",
        {"layer_types": ["linear_attention", "full_attention"], "moe_intermediate_size": 32}
        | {"shared_expert_intermediate_size": 32, "num_experts_per_tok": 2}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_experts": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    ),
    "mistral": ("mistral", {"sliding_window": 6}),
    "gemma2": (
        "gemma2",
        {"sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gpt2": ("gpt2", {}),
    "phi": ("phi", {"tie_word_embeddings": False}),  # its head has a bias
    "moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "stray_window": ("llama", {"sliding_window": 64}),  # which a Llama ignores
    "buffers": (
        "glm4_moe",
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "teacher": ("llama", {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3}),
    "padded": ("llama", {"vocab_size": VOCAB + 61, "tie_word_embeddings": False}),
    "wide": ("llama", {"vocab_size": 200_000}),
    "four_heads": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "foreign": ("llama", {}),  # two of its tokens have changed places
    "roomy": ("llama", {"max_position_embeddings": 2048}),
    "deep": ("llama", {"num_hidden_layers": 24}),
    "scaled_head": ("granite", {"logits_scaling": 4.0}),
    "recurrent": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"]}
        | {"conv_dim": 64, "block_dim": 64, "block_ff_dim": 96},  # which vLLM reads
    ),
    "own_attention": ("bloom", {}),
}


def make_tokenizer(template=TEMPLATE, foreign=False):
    """One token for each byte. It adds a BOS, and pads with its EOS."""
    vocab = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    if foreign:
        vocab["q"], vocab["z"] = vocab["z"], vocab["q"]
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<end>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def make_model(folder, kind):
    torch.manual_seed(0)
    if kind in MULTIMODAL:
        model = make_multimodal(kind, SHAPE, folder)
    else:
        family, settings = KINDS[kind]
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | settings))
    if kind == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    if kind == "buffers":
        torch.nn.init.normal_(model.model.layers[1].mlp.gate.e_score_correction_bias)
    model.save_pretrained(folder)
    make_tokenizer(foreign=kind == "foreign").save_pretrained(folder)
    # Sampling defaults that must not be inherited, and a second id that ends a response.
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5, "temperature": 0.3}
    (folder / "generation_config.json").write_text(
        json.dumps(defaults | {"eos_token_id": [EOS, END]})
    )
    return folder


def configure(model, *overrides):
    return load_config(None, [f"model.name={model}", "run.wandb=off", *overrides])


def open_model(folder, dtype=torch.float32):
    own_class = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    return own_class.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def plain_logprobs(model, prompt, response, temperature=1.0):
    """[response tokens, vocabulary], from the model's own full logits."""
    ids = torch.tensor([[*map(int, prompt), *map(int, response)]])
    return (model(ids).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)


def plain_scores(model, prompt, response, temperature=1.0):
    """One sample's log-probs and entropies."""
    logprobs = plain_logprobs(model, prompt, response, temperature)
    picked = logprobs[range(len(response)), list(map(int, response))]
    return picked, -(logprobs.exp() * logprobs).sum(-1)


def make_groups(advantages, seed=0, longest=12):
    """Random samples of uneven lengths. Every other one ends on the EOS, which is also the pad."""
    rng = np.random.default_rng(seed)
    groups = []
    for number, group_advantages in enumerate(advantages):
        trajectories = []
        for repetition, advantage in enumerate(group_advantages):
            ids = rng.integers(0, 256, rng.integers(1, longest + 1)).astype(np.int32)
            stopped = repetition % 2 == 0
            ids[-1] = EOS if stopped else ids[-1]
            trajectories.append(
                Trajectory(
                    repetition_id=repetition,
                    response="",
                    response_ids=ids,
                    rollout_logprobs=rng.normal(-5.8, 0.5, len(ids)).astype(np.float32),
                    loss_mask=np.ones(len(ids), bool),
                    finish_reason="stop" if stopped else "length",
                    policy_version=0,
                    grade=Grade(float(advantage > 0), advantage > 0),
                    reward=float(advantage > 0),
                    advantage=advantage,
                )
            )
        problem = Problem(str(number), "made", "ab"[number % 2], "", None, {})
        prompt = rng.integers(0, 256, rng.integers(1, 15)).astype(np.int32)
        groups.append(Group(f"g{number}", problem, prompt, trajectories))
    return groups
