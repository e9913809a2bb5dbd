"""What runs inside a submitit job: a supervisor that launches ranks, watches them and records their failures."""
