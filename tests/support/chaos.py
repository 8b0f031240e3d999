"""Runs jobs on a cluster while each component fails in turn, then checks invariants."""

import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from standardwebhooks import Webhook

from captiond import ApiError, Client
from tests.support.processes import get_process_tree
from tests.support.sample_images import make_noise_image
from tests.support.service import wait_until

LEASE_S = 6
CHAOS_SETTINGS = {"threads": 1, "lease_seconds": LEASE_S, "faults": "inject_latency=0.06"}
OUTAGE_S = LEASE_S + 2
RECOVERY_TIMEOUT_S = 180
CORRUPT_IMAGE_INTERVAL = 25
CAPTION_LEASES_QUERY = "SELECT holder, token FROM leases WHERE host IS NULL"
FETCH_LEASES_QUERY = "SELECT holder, token FROM leases WHERE host IS NOT NULL"


@dataclass(frozen=True)
class InvariantCheck:
    name: str
    actual: int
    expected: int


class ChaosRun:
    def __init__(
        self, cluster, servers, origin, *, job_count, items_per_job, seed=0, log_progress=None
    ):
        self._cluster = cluster
        self._api = cluster.api
        self._servers = servers
        self._origin = origin
        self._job_count = job_count
        self._items_per_job = items_per_job
        self._random = random.Random(seed)
        self._log_progress = log_progress
        self._webhook_secret = self._api.client.webhooks.secret().secret
        self._webhook_url = origin.add_route(self._receive_webhook)
        self._rejected_event_ids = set()
        self._events_by_id = {}
        self._faults = {
            "SIGKILL a worker that is captioning": partial(self._kill_worker, CAPTION_LEASES_QUERY),
            "SIGKILL the API": self._kill_api,
            "suspend a worker until its lease expires": self._expire_worker_lease,
            "SIGKILL Redis and restart it empty": partial(self._restart_server, servers.redis),
            "SIGKILL a worker that is fetching": partial(self._kill_worker, FETCH_LEASES_QUERY),
            "crash and restart PostgreSQL": partial(self._restart_server, servers.postgres),
            "SIGKILL and restart S3": partial(self._restart_server, servers.s3),
        }

    def inject_faults(self, *, round_count):
        """Inject each fault `round_count` times, while items are pending and jobs are submitted."""
        fault_schedule = list(self._faults.items()) * round_count
        with ThreadPoolExecutor(2) as pool:
            futures = []
            for fault_index, (description, inject_fault) in enumerate(fault_schedule):
                first_job_index, *remaining_job_indices = range(self._job_count)[
                    fault_index :: len(fault_schedule)
                ]
                futures.append(pool.submit(self._submit_job, first_job_index))
                wait_until(self._count_pending_items, description="a pending item")
                futures += [pool.submit(self._submit_job, index) for index in remaining_job_indices]
                if self._log_progress:
                    self._log_progress(
                        f"{description}, with {self._count_pending_items():,} items pending"
                    )
                inject_fault()
                wait(futures)
            job_ids = [future.result() for future in futures]
        for condition in (lambda: not self._count_pending_items(), self._is_idle):
            with suppress(AssertionError):  # on a timeout, `_check_invariants` reports details
                wait_until(condition, timeout_s=RECOVERY_TIMEOUT_S)
        return self._check_invariants(job_ids)

    def _submit_job(self, job_index):
        """Retry with one idempotency key until the job is accepted. Return its id."""
        images = []
        for index in range(self._items_per_job):
            image = make_noise_image((job_index, index))
            images.append(image[:60] if _is_corrupt(index) else image)
        if job_index % 3 != 2:
            images = [
                self._origin.add_route(partial(_respond_after_delay, image)) for image in images
            ]

        def try_submit_job():
            try:
                return client.submit(
                    images,
                    webhook_url=self._webhook_url,
                    webhook_events=["items.settled", "job.completed"],
                    idempotency_key=str(job_index),
                )
            except ApiError as error:
                if error.status not in {None, 503}:
                    raise
                time.sleep(0.5)

        with Client(self._api.url, self._api.key) as client:
            return wait_until(
                try_submit_job, timeout_s=RECOVERY_TIMEOUT_S, description="job submission"
            ).id

    def _receive_webhook(self, handler):
        event_id = handler.headers["webhook-id"]
        if event_id.endswith("0") and event_id not in self._rejected_event_ids:
            self._rejected_event_ids.add(event_id)
            return handler.send_reply(500)
        verifier = Webhook(self._webhook_secret)
        self._events_by_id[event_id] = verifier.verify(handler.body, dict(handler.headers))
        return handler.send_reply(204)

    def _suspend_lease_holder(self, leases_query):
        """Suspend a worker while it holds a lease in `leases_query`. Return (worker, token)."""

        def try_suspend_worker():
            for holder, token in self._api.execute_sql(leases_query):
                for worker in self._cluster.workers:
                    pids = {str(process.pid) for process in get_process_tree(worker.popen.pid)}
                    if holder.split(":")[-1] in pids:
                        worker.suspend()
                        time.sleep(0.2)  # let an in-flight commit finish
                        if (holder, token) in self._api.execute_sql(leases_query):
                            return worker, token
                        worker.resume()
            return None

        return wait_until(try_suspend_worker, description="a worker holding a lease")

    def _kill_worker(self, leases_query):
        worker, _ = self._suspend_lease_holder(leases_query)
        for process in get_process_tree(worker.popen.pid):
            process.kill()
        worker.popen.wait()
        worker.start()

    def _expire_worker_lease(self):
        worker, token = self._suspend_lease_holder(CAPTION_LEASES_QUERY)
        lease_query = f"SELECT 1 FROM leases WHERE token = '{token}'"
        wait_until(lambda: not self._api.execute_sql(lease_query), description="lease expiry")
        time.sleep(1)
        worker.resume()

    def _kill_api(self):
        time.sleep(self._random.uniform(0, 0.3))
        self._api.start(warm=False)  # kills the running process first

    def _restart_server(self, server):
        wait_until(lambda: self._api.execute_sql("SELECT 1 FROM leases"), description="a lease")
        server.kill()
        time.sleep(OUTAGE_S)
        server.start()
        self._servers.wait_until_ready()

    def _count_pending_items(self):
        return self._api.execute_sql("SELECT coalesce(sum(pending), 0) FROM jobs")[0][0]

    def _is_idle(self):
        tables = ("leases", "pending_deletions", "webhook_deliveries WHERE status = 'pending'")
        return not any(self._api.execute_sql(f"SELECT 1 FROM {table}") for table in tables)

    def _check_invariants(self, job_ids):
        client = self._api.client
        items_by_job_id = {job_id: list(client.items(job_id)) for job_id in job_ids}
        jobs = [client.job(job_id) for job_id in items_by_job_id]
        items = [item for job_items in items_by_job_id.values() for item in job_items]
        valid_items = [item for item in items if not _is_corrupt(item.index)]
        corrupt_items = [item for item in items if _is_corrupt(item.index)]
        payloads_by_item_id = defaultdict(list)
        completion_counts = Counter()
        for event in self._events_by_id.values():
            if event["type"] == "job.completed":
                completion_counts[event["data"]["job"]["id"]] += 1
            else:
                for payload in event["data"]["items"]:
                    payloads_by_item_id[payload["id"]].append(payload)
        metrics = self._api.get_metrics()
        item_count = self._job_count * self._items_per_job

        def has_consistent_counts(job):
            row_counts = Counter(item.status for item in items_by_job_id[job.id])
            row_counts["total"] = len(items_by_job_id[job.id])
            return row_counts == Counter(vars(job.counts))

        def is_reported_once(item):
            return payloads_by_item_id[item.id] == [json.loads(item.model_dump_json())]

        checks = [
            ("jobs stored", len(list(client.jobs())), self._job_count),
            ("jobs completed", sum(job.status == "completed" for job in jobs), self._job_count),
            (
                "jobs whose counts equal their rows",
                sum(map(has_consistent_counts, jobs)),
                self._job_count,
            ),
            (
                "items finalized",
                round(sum(metrics[name] for name in metrics if name.startswith("items_total"))),
                item_count,
            ),
            (
                "valid images captioned",
                sum(item.status == "succeeded" for item in valid_items),
                len(valid_items),
            ),
            (
                "corrupt images failed as undecodable",
                sum(item.error.code == "undecodable_image" for item in corrupt_items if item.error),
                len(corrupt_items),
            ),
            (
                "items in exactly one event, with their final state",
                sum(map(is_reported_once, items)),
                item_count,
            ),
            (
                "jobs with exactly one job.completed",
                sum(completion_counts[job.id] == 1 for job in jobs),
                self._job_count,
            ),
            ("webhooks received", len(self._events_by_id), len(list(client.webhooks.deliveries()))),
            (
                "staged objects remaining",
                sum(key.startswith("work/") for key in self._api.list_objects()),
                0,
            ),
        ]
        return [InvariantCheck(*check) for check in checks]


def _is_corrupt(item_index):
    return item_index % CORRUPT_IMAGE_INTERVAL == 1


def _respond_after_delay(image, handler):
    time.sleep(0.15)  # simulate network latency, so that a fault can interrupt a fetch
    handler.send_reply(200, image)
