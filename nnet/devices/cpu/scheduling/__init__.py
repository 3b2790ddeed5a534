"""How commands become fused jobs, and how threads share them."""
