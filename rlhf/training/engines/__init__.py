"""How an optimizer step runs on one rank or many. Only this package knows Accelerate and DeepSpeed."""
