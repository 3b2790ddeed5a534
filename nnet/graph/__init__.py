"""Networks: their graphs and files, and how a computation on one is planned and run."""
