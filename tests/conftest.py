import signal

from hypothesis import HealthCheck, settings

# They have their own commands in scripts/.
collect_ignore = ["real_node", "slurm_clients", "spark"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell ignores SIGINT in what it runs in the background, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.browser", "tests.support.postgres"]
