"""Trains a tiny GPT-2 on the bytes of a text file, and goes on from the last checkpoint if there is one."""

import argparse
import hashlib
import os
import threading
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

CONTEXT = 32


class Hang(TrainerCallback):
    """For rehearsing a failure at a known step."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            print(f"hanging at step {self.step}", flush=True)
            threading.Event().wait()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--train_file", default="data/train.txt")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--max_steps", type=int, required=True)
    parser.add_argument("--save_steps", type=int, required=True)
    parser.add_argument("--hang_at", type=int, help="a step at which a run from scratch hangs")
    options = parser.parse_args()

    text = list(Path(options.train_file).read_bytes())
    blocks = [text[start : start + CONTEXT] for start in range(0, len(text) - CONTEXT, CONTEXT)]
    dataset = [{"input_ids": block, "labels": block} for block in blocks]

    set_seed(0)
    config = GPT2Config(
        vocab_size=256, n_positions=CONTEXT, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    arguments = TrainingArguments(
        output_dir=options.output_dir,
        max_steps=options.max_steps,
        save_steps=options.save_steps,
        logging_steps=10,
        learning_rate=3e-3,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    checkpoint = get_last_checkpoint(options.output_dir) if os.path.isdir(options.output_dir) else None
    print(f"process {arguments.process_index} of {arguments.world_size} starts from {checkpoint}", flush=True)
    callbacks = [] if checkpoint else [Hang(options.hang_at)]
    trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    weights = b"".join(parameter.detach().cpu().numpy().tobytes() for parameter in model.parameters())
    print(f"final weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)


if __name__ == "__main__":
    main()
