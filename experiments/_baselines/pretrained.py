"""Pretrained models from Hugging Face, which need the extra `pretrained`."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(f'this needs {name}: pip install ".[pretrained]"') from error


def embed(name: str, texts: Sequence[str]) -> np.ndarray:
    """A vector of length 1 for each text."""
    model = _module("sentence_transformers").SentenceTransformer(name)
    return model.encode(list(texts), normalize_embeddings=True)


def log_odds(name: str, answers: tuple[str, str]) -> Callable[[Sequence[str]], np.ndarray]:
    """How far a language model prefers the first of two one-word answers to each prompt."""
    torch, transformers = _module("torch"), _module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    is_seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lead = "" if is_seq2seq else " "
    first, second = (tokenizer.encode(lead + x, add_special_tokens=False)[0] for x in answers)

    @torch.inference_mode()
    def ask(prompts: Sequence[str]) -> np.ndarray:
        texts = [prompt + "\nAnswer:" * (not is_seq2seq) for prompt in prompts]
        inputs = tokenizer(texts, return_tensors="pt", padding=True)
        if is_seq2seq:
            start = torch.full((len(texts), 1), model.config.decoder_start_token_id)
            logits = model(**inputs, decoder_input_ids=start).logits[:, 0]
        else:
            logits = model(**inputs).logits[range(len(texts)), inputs["attention_mask"].sum(1) - 1]
        return (logits[:, first] - logits[:, second]).numpy()

    return ask
