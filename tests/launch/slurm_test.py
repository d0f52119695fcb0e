"""Runs under a real Slurm of one node, in a network namespace of its own. For root only."""

import os
import shutil
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

from jobs import SMALL, TRAIN, Case, wait_until

PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
PACKAGES = "slurmctld slurmd slurm-client munge libpmix-dev iproute2"
ADDRESS = "192.0.2.1"
FLAGS = [*SMALL, "--reproducible", "--threads=1"]
STOPPED = 75

CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}
SlurmdSpoolDir={state}/spool
SlurmctldPidFile={state}/controller.pid
SlurmdPidFile={state}/node.pid
TmpFS={state}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class OneNode(Case):
    def setUp(self):
        super().setUp()
        for program in ("ip", "munged", "slurmctld", "slurmd", "srun"):
            self.assertTrue(shutil.which(program, path=PATH), f"install Debian's {PACKAGES}")
        # A socket's path must be short, and Bazel's folders are not.
        state = Path(tempfile.mkdtemp(dir="/tmp"))
        self.addCleanup(shutil.rmtree, state)
        host = socket.gethostname().partition(".")[0]
        (state / "slurm.conf").write_text(CONFIG.format(host=host, address=ADDRESS, state=state))
        # Nothing here uses cgroups, and unlike version 2 this one then leaves them alone.
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (state / "spool").mkdir()
        (state / "key").write_bytes(os.urandom(64))
        self.env = {"PATH": PATH, "SLURM_CONF": str(state / "slurm.conf"), "HOME": str(state)}

        # Slurm resolves no address on a host that has only the loopback one.
        namespace = f"shard8-slurm-{os.getpid()}"
        self.inside = ["ip", "netns", "exec", namespace]
        self.succeed("ip", "netns", "add", namespace, **self.env)
        self.addCleanup(subprocess.run, ["ip", "netns", "delete", namespace], env=self.env)
        for command in (
            "link add wire type veth peer other",
            f"address add {ADDRESS}/24 dev wire",
            *(f"link set {link} up" for link in ("lo", "wire", "other")),
        ):
            self.slurm("ip", *command.split())

        files = {
            "key-file": "key",
            "socket": "munge.socket",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        self.begin("munged", "-F", "--force", *(f"--{k}={state / v}" for k, v in files.items()))
        wait_until((state / "munge.socket").exists, 30, "munged")
        daemons = [self.begin(daemon, "-D") for daemon in ("slurmctld", "slurmd")]

        def is_idle():
            for daemon in daemons:
                self.assertIsNone(daemon.process.poll(), daemon.output())
            return "idle\n" in self.slurm("sinfo", "-h", "-o%t")

        wait_until(is_idle, 60, "an idle node")

    def begin(self, *command):
        return self.start(*self.inside, *command, **self.env)

    def slurm(self, *command):
        return self.succeed(*self.inside, *command, **self.env)

    def srun(self, tasks, *flags):
        return ["srun", "--mpi=pmix", f"--ntasks={tasks}", TRAIN, *FLAGS, "--out=out", *flags]

    def test_scancel_leaves_a_checkpoint_that_resumes_to_the_bits_of_threads(self):
        job = self.begin(*self.srun(3, "--steps=1000000"))
        self.await_training(job)
        self.assertIn("3, started by srun", job.output())
        self.slurm("scancel", self.slurm("squeue", "-h", "-o%i").strip())
        self.assertEqual(job.finish(60), STOPPED, job.output())
        done = len(self.curve("out"))
        self.assertIn(f"Stopped after step {done},", job.output())

        steps = f"--steps={done + 3}"
        output = self.slurm(*self.srun(2, steps, "--resume"))
        self.assertIn(f"Resuming from the checkpoint of step {done} ", output)
        self.succeed(TRAIN, *FLAGS, steps, "--out=threads")
        self.assertEqual(self.curve("out"), self.curve("threads"))

    def test_tasks_without_mpi_are_refused(self):
        job = self.begin("srun", "--mpi=none", "--ntasks=2", TRAIN, *FLAGS)
        self.assert_fails(job, "use mpirun or srun --mpi=pmix", seconds=60)


if __name__ == "__main__":
    unittest.main()
