"""Print the operations in the products of one training step, for each token.

As is usual, attention counts in full, with no credit for a causal mask.
"""

import argparse
import json
from typing import Any

import common


def flops_per_token(config: dict[str, Any], seq: int) -> int:
    if config["model_type"] == "gpt2":
        layers, width = config["n_layer"], config["n_embd"]
        queries = keys = width
        mlp = 2 * (config.get("n_inner") or 4 * width)
    else:
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        head = config.get("head_dim") or width // config["num_attention_heads"]
        queries = head * config["num_attention_heads"]
        keys = head * config["num_key_value_heads"]
        mlp = 3 * config["intermediate_size"]
    layer = width * (2 * queries + 2 * keys + mlp) + 2 * seq * queries
    return int(6 * (layers * layer + width * config["vocab_size"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="DIR_OR_HUB_ID")
    parser.add_argument("seq", type=int)
    args = parser.parse_args()
    config = json.loads(common.model_file(args.model, "config.json").read_text())
    print(flops_per_token(config, args.seq))


if __name__ == "__main__":
    main()
