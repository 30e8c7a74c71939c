"""One repair: read, rewrite until legal, write aside, try in the runtime, and repeat with what that showed."""
