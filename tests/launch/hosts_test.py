"""A run on two hosts, which are network namespaces joined by a link of their own. For root only."""

import os
import shutil
import subprocess
import unittest

from jobs import ENDLESS, GRACE, MPIRUN, SMALL, TIMEOUT, TRAIN, Case, wait_until

IP = shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin") or "ip"
NETWORK = "192.0.2"


def ip(*arguments):
    subprocess.run([IP, *arguments], check=True)


class TwoHosts(Case):
    def setUp(self):
        super().setUp()
        self.hosts = [f"shard8-{os.getpid()}-{number}" for number in (1, 2)]
        for host in self.hosts:
            ip("netns", "add", host)
            self.addCleanup(ip, "netns", "delete", host)
        first, second = self.hosts
        ip(*f"link add wire netns {first} type veth peer wire netns {second}".split())
        for number, host in enumerate(self.hosts, 1):
            ip("-n", host, "address", "add", f"{NETWORK}.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", host, "link", "set", link, "up")

    def script(self, name, text):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)

    def launch(self, *flags):
        # In place of ssh: its first argument is the second host, and the rest a command.
        login = self.script(
            "login",
            f"shift; exec {IP} netns exec {self.hosts[1]} unshare --uts "
            'sh -c "hostname second; $*"',
        )
        # mpirun hears nothing from a host that is cut off, so each rank leaves its own account.
        rank = self.script(
            "rank",
            'trap : TERM; "$@" 2>errors.$PMIX_RANK; '
            "code=$?; echo $code >code.$PMIX_RANK; exit $code",
        )
        return self.start(
            *[IP, "netns", "exec", self.hosts[0], MPIRUN, "--prtemca", "plm_ssh_agent", login],
            *["--host", f"{NETWORK}.1,{NETWORK}.2", "--bind-to", "none", "-np", "2"],
            *[rank, TRAIN, *flags, "--threads=1", "--out=out"],
            OMPI_MCA_btl="self,tcp",
        )

    def bytes_sent(self):
        command = [IP, "netns", "exec", self.hosts[1], "cat"]
        return int(subprocess.check_output([*command, "/sys/class/net/wire/statistics/tx_bytes"]))

    def test_a_run_over_tcp_gives_the_bits_of_threads(self):
        flags = [*SMALL, "--steps=4", "--reproducible"]
        job = self.launch(*flags)
        self.assertEqual(job.finish(120), 0, job.output())
        self.succeed(TRAIN, *flags, "--out=threads")
        self.assertEqual(self.curve("out"), self.curve("threads"))
        self.assertGreater(self.bytes_sent(), 500_000)

    def cut_link_and_await_ranks(self, job):
        self.await_training(job)
        ip("-n", self.hosts[1], "link", "set", "wire", "down")
        wait_until(
            lambda: not job.pids("PMIX_RANK=0") and not job.pids("PMIX_RANK=1"),
            TIMEOUT + GRACE,
            "both ranks to end",
        )

    def test_a_cut_link_ends_the_ranks_on_both_sides(self):
        self.cut_link_and_await_ranks(self.launch(*ENDLESS))
        for rank in (0, 1):
            self.assertEqual((self.folder / f"code.{rank}").read_text(), "1\n")
            errors = (self.folder / f"errors.{rank}").read_text()
            self.assertRegex(errors, f"rank {rank} waited {TIMEOUT}s in")

    # mpirun waits for its daemon until TCP gives up, which by default takes a quarter of an hour.
    def test_a_cut_link_leaves_no_process_once_tcp_gives_up(self):
        job = self.launch(*ENDLESS)
        self.cut_link_and_await_ranks(job)
        # Only now, or TCP might give up before the ranks' deadline, which by default it does not.
        for host in self.hosts:
            ip("netns", "exec", host, "sh", "-c", "echo 3 >/proc/sys/net/ipv4/tcp_retries2")
        self.assert_fails(job)


if __name__ == "__main__":
    unittest.main()
