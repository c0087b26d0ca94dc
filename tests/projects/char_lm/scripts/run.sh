#!/bin/sh
set -eu
cd "$(dirname "$0")/.."
torchrun train.py --output_dir out/char-lm --max_steps 40 --save_steps 20 "$@"
