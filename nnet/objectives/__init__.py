"""What training maximises. `base` has the protocol; the trainer knows no objective by name."""
