"""Scores batches of tokens with a Llama that is built from its configuration, in float32."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="use torch.compile, for comparison")
    args = parser.parse_args()

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8 * args.width,
        hidden_size=args.width,
        intermediate_size=11 * args.width // 4,
        num_hidden_layers=args.layers,
        num_attention_heads=max(1, args.width // 64),
        max_position_embeddings=args.length,
        use_cache=False,
    )
    with torch.device(args.device):
        model = LlamaForCausalLM(config).eval()
    score = torch.compile(model) if args.compile else model

    losses = []
    with torch.no_grad():
        for _ in range(args.batches):
            tokens = torch.randint(config.vocab_size, (args.batch, args.length)).to(args.device)
            output = score(input_ids=tokens, labels=tokens)
            losses.append(output.loss)
    print(f"loss {torch.stack(losses).mean().item():.5f}, size of the last logits {output.logits.norm().item():.2f}")


if __name__ == "__main__":
    main()
