"""Continue prompts with transformers, and print a JSON line for each search."""

import argparse
import json
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def continuation(model: Any, prompt: list[int], **options: Any) -> dict[str, Any]:
    """The new tokens, and their log-probabilities from one pass with no cache."""
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    whole = model.generate(ids, attention_mask=mask, do_sample=False, **options)
    new = whole[0, len(prompt) :]
    with torch.no_grad():
        rows = model(whole).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    scores = rows.gather(1, new[:, None])[:, 0].tolist()
    return {"tokens": new.tolist(), "log_probabilities": [round(x, 5) for x in scores]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-new-tokens", required=True, type=int)
    parser.add_argument("--beams", required=True, type=int, nargs="+")
    parser.add_argument("prompts", nargs="+")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for prompt in args.prompts:
        ids = tokenizer(prompt).input_ids
        for beams in args.beams:
            new = continuation(
                model, ids, num_beams=beams, max_new_tokens=args.max_new_tokens
            )
            case = {"prompt": prompt, "beams": beams, "prompt_tokens": ids}
            ended = new["tokens"][-1] == tokenizer.eos_token_id
            print(json.dumps({**case, **new, "ended": ended}))


if __name__ == "__main__":
    main()
