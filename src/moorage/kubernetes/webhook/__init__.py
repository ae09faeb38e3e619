"""The admission webhooks: `moorage webhook`, and the check of resizes that the scheduler serves."""
