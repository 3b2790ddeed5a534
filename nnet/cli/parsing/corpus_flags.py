"""Help for the arguments of the programs that take a model folder and transcribed audio."""

MODEL_HELP = "a model folder, with HCLG.fst, or HCLr.fst and Gr.fst"
DATA_HELP = "recordings with transcripts: a folder, a manifest such as a CSV file, or one recording"
