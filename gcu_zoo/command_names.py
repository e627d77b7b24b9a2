"""The commands, each with its line of help."""

COMMANDS = {
    "fit": "train a model",
    "validate": "score a model on the validation split",
    "test": "score a model on the test split",
    "sweep": "run a W&B sweep file on this machine, without an account",
    "suite": "rank activations against their rivals, on nine small tasks",
    "report": "tables, statistics and plots from the runs under a folder",
    "inspect": "show a network's activation sites and its gradients, before and after replacing",
    "convert": "give a trained network another activation, and keep what it computes",
    "predict": "classify image files or folders",
    "publish": "write a run's model to a folder, the Hugging Face Hub or W&B",
    "verify": "score models again, and compare with the accuracy that they list",
    "export": "write a model as ONNX",
    "list": "list activations, models, weights or configs",
    "config": "print a shipped config",
    "bench": "time GCU against other activations, and training against a plain script",
    "xor": "train single neurons on XOR",
    "plot": "draw activations or feature maps",
}
IMPORT_HELP = "run your own register_activation and register_model calls first; may be repeated"
