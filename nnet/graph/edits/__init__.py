"""Changes to a network: Kaldi's edit directives, and the rewrites behind them."""
