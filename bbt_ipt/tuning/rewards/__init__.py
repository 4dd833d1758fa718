"""Rewards: functions of generated text, called as TRL calls them."""
