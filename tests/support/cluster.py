"""A production-like deployment: the API, beat and workers as separate processes."""

from tests.support.processes import Process, find_free_ports
from tests.support.service import CAPTIOND_PATH, Service, build_environment, wait_until


class Cluster:
    def __init__(self, directory, *, worker_count, extra_model_worker_count=0, **settings):
        """Each of the `worker_count` workers runs both the I/O role and the model role."""
        [port] = find_free_ports(1)  # fixed, so that the API restarts at the same address
        self.api = Service(
            directory, subcommand="api", port=port, api_key="cluster-key", **settings
        )

        def create_process(log_name, *arguments):
            env = build_environment(**self.api.settings)
            log_file = directory / f"{log_name}.log"
            return Process([CAPTIOND_PATH, *arguments], log_file=log_file, env=env)

        self.beat = create_process("beat", "beat")
        self.workers = [
            create_process(f"worker-{index}", "worker") for index in range(worker_count)
        ]
        self.workers += [
            create_process(f"model-{index}", "worker", "--role", "model")
            for index in range(extra_model_worker_count)
        ]
        self._expected_role_count = 1 + 2 * worker_count + extra_model_worker_count

    def __enter__(self):
        try:
            self.api.start(warm=False)
            for process in (self.beat, *self.workers):
                process.start()
            wait_until(self._is_ready, timeout_s=300, description="worker startup")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in (self.beat, *self.workers, self.api):
            process.close()

    def _is_ready(self):
        ready_roles = self.api.execute_sql("SELECT role FROM workers WHERE status = 'ready'")
        return len(ready_roles) >= self._expected_role_count
