"""A Locust master that takes its orders from `gateway loadtest` and hands back its workers' reports."""

import locust  # isort: skip (it patches the standard library for gevent, so it comes first)

import os
import socket
import subprocess
import sys
from typing import NoReturn

import gevent
import msgspec
from gevent.fileobject import FileObjectPosix
from locust.argument_parser import get_parser
from locust.env import Environment
from locust.exception import RPCError
from locust.rpc import Message

from engines.launch.tether import tethered
from loadtests.locustfile import ModelUser
from loadtests.running.course import Job
from loadtests.running.messages import claim_stdout, framed, read_order
from loadtests.swarm.crew import Swarm
from loadtests.swarm.post import HELLO, ORDER, REPORT, split_secrets

WORKER_WAIT_S = 300
USERS_PER_S_A_WORKER = 100  # the most that Locust advises
POLL_S = 0.05


class Master:
    def __init__(self, swarm: Swarm) -> None:
        self._swarm, self._reports = swarm, claim_stdout()
        self._environment = Environment(
            user_classes=[ModelUser], events=locust.events, parsed_options=get_parser().parse_args([])
        )
        self._runner = self._environment.create_master_runner(swarm.host, swarm.port)
        self._runner.register_message(REPORT, self._pass_on)
        self._local: list[subprocess.Popen[bytes]] = []
        self._workers: list[str] = []
        self._runner.register_message(HELLO, lambda msg, **_: self._workers.append(msg.node_id))
        self._gathered = False
        self._spawning = gevent.spawn(lambda: None)
        if swarm.web_port:
            socket.create_server(("127.0.0.1", swarm.web_port)).close()  # Locust would only log that it is taken
            self._environment.create_web_ui("127.0.0.1", swarm.web_port)
            print(f"Locust's web UI: http://127.0.0.1:{swarm.web_port}", file=sys.stderr)

    def serve(self) -> None:
        orders = FileObjectPosix(sys.stdin.fileno(), "rb", close=False)
        try:
            while order := read_order(orders.read):
                if isinstance(order, Job):
                    self._assign(order)
                    continue
                self._runner.send_message(ORDER, {"order": msgspec.msgpack.encode(order)})
                if order == "start":
                    self._spawning = gevent.spawn(self._runner.start, *self._users)
                elif order == "stop":
                    self._spawning.kill()
                    self._runner.stop()
        finally:
            self._runner.quit()
            for worker in self._local:
                worker.terminate()
            for worker in self._local:
                worker.wait()

    def _assign(self, job: Job) -> None:
        job, secrets = split_secrets(job)
        if not self._gathered:
            self._gather(secrets)
        self._wait_for_workers()
        users = job.load.concurrency or 1
        self._users = users, users / job.load.ramp_s if job.load.ramp_s else USERS_PER_S_A_WORKER * job.parts
        self._environment.host = job.address.url
        self._runner.send_message(ORDER, {"order": msgspec.msgpack.encode(job)}, self._workers[job.part])

    def _gather(self, secrets: dict[str, str]) -> None:
        swarm = self._swarm
        host = "127.0.0.1" if swarm.host in ("*", "0.0.0.0") else swarm.host
        options = ["--worker", "--master-host", host, "--master-port", str(swarm.port)]
        command = tethered([sys.executable, "-P", "-m", "loadtests.swarm", *options, "--loglevel", "ERROR"])
        for _ in range(swarm.local_workers):
            quiet = subprocess.DEVNULL
            self._local.append(subprocess.Popen(command, env=os.environ | secrets, stdin=quiet, stdout=quiet))
        if remote := swarm.workers - swarm.local_workers:
            hint = f"python -m loadtests.swarm --worker --master-host THIS_HOST --master-port {swarm.port}"
            print(f"Waiting for {remote} more Locust worker(s). Start each with: {hint}", file=sys.stderr)
        self._wait_for_workers()
        self._gathered = True
        gevent.spawn(self._watch).link_exception(self._fail)

    def _wait_for_workers(self) -> None:
        for _ in range(int(WORKER_WAIT_S / POLL_S)):
            if len(self._runner.clients.ready) == len(self._workers) == self._swarm.workers:
                return
            if any(worker.poll() is not None for worker in self._local):
                break
            gevent.sleep(POLL_S)
        self._fail(f"{len(self._runner.clients.ready)} Locust workers are ready, where {self._swarm.workers} should be")

    def _watch(self) -> None:
        """A stopped worker is off the list for a moment, so only a long absence counts."""
        absent_s = 0.0
        while absent_s < 5:
            gevent.sleep(POLL_S)
            present = {worker.id for worker in self._runner.clients.all if worker.state != "missing"}
            absent_s = 0.0 if present == set(self._workers) else absent_s + POLL_S
        self._fail("a Locust worker left or joined in mid-run")

    def _pass_on(self, msg: Message, **_: object) -> None:
        self._reports.write(framed(msg.data["report"]))
        self._reports.flush()

    def _fail(self, cause: object) -> NoReturn:
        print(f"Error: {getattr(cause, 'exception', cause)}", file=sys.stderr)
        os._exit(1)  # from any greenlet; the workers are tethered, and follow


if __name__ == "__main__":
    try:
        Master(msgspec.json.decode(sys.argv[1], type=Swarm)).serve()
    except (RPCError, OSError) as error:
        sys.exit(f"Error: {error}")
