"""The learning check takes no broken run for a good one."""

import json
import math
import unittest

from check_learning import final_loss


def metrics(losses, skipped=()):
    lines = ({"loss": loss, "skipped": i in skipped} for i, loss in enumerate(losses))
    return "".join(json.dumps(line) + "\n" for line in lines)


class FinalLoss(unittest.TestCase):
    def test_it_is_the_mean_of_the_last_quarter(self):
        self.assertEqual(final_loss(metrics([9.0] * 6 + [3.0, 2.0]), 8), 2.5)

    def test_a_run_with_null_skipped_or_missing_steps_has_none(self):
        for text in (
            metrics([None, 4.0] * 4),
            metrics([None] * 8),
            metrics([None] + [1.0] * 7),
            metrics([1.0] * 8, skipped=[3]),
            metrics([1.0] * 7),
            "",
        ):
            self.assertTrue(math.isnan(final_loss(text, 8)), text)


if __name__ == "__main__":
    unittest.main()
