"""Checkpoints of ranks that are processes."""

import signal
import unittest

from jobs import MPIRUN, SMALL, TRAIN, Case, wait_until

FLAGS = [*SMALL, "--reproducible", "--export"]
STOPPED = 75


class Resuming(Case):
    def test_stopped_on_two_processes_and_resumed_on_three(self):
        endless = [MPIRUN, "-np", "2", TRAIN, *FLAGS, "--steps=1000000", "--out=out"]
        job = self.start(*endless, "--checkpoint_every=2")
        self.await_training(job)
        job.signal_rank(1, signal.SIGTERM)
        self.assertEqual(job.finish(60), STOPPED, job.output())
        self.assertIn(f"Stopped after step {len(self.curve('out'))},", job.output())

        # mpirun passes this signal on, and waits.
        job = self.start(*endless, "--resume")
        wait_until(lambda: "Writing to" in job.output(), 60, "the resumption")
        job.process.send_signal(signal.SIGUSR1)
        self.assertEqual(job.finish(60), STOPPED, job.output())

        done = len(self.curve("out"))
        flags = [*FLAGS, f"--steps={done + 3}"]
        output = self.succeed(MPIRUN, "-np", "3", TRAIN, *flags, "--out=out", "--resume")
        self.assertIn(f"Resuming from the checkpoint of step {done} ", output)
        self.succeed(TRAIN, *flags, "--out=unbroken")
        self.assertEqual(self.curve("out"), self.curve("unbroken"))
        ours, theirs = (
            self.folder / out / "model/model.safetensors" for out in ("out", "unbroken")
        )
        self.assertEqual(ours.read_bytes(), theirs.read_bytes())


if __name__ == "__main__":
    unittest.main()
