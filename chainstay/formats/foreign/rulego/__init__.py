"""RuleGo's rule chains."""
