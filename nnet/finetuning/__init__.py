"""Fine-tuning a released chain model from audio and transcripts. See docs/finetuning.md."""
