"""Random calls on an offloaded run beside a plain twin.

SPILLWAY_SEEDS sets how many runs there are, and SPILLWAY_FIRST_SEED where they start.
"""

import os
import random
import unittest

import torch
import torch.distributed as dist

from support import OffloadTest, is_offloaded
from twin import Run, compare
from twin_calls import CALLS, by_chance, convert_and_back

SEEDS = int(os.environ.get("SPILLWAY_SEEDS", "24"))
FIRST_SEED = int(os.environ.get("SPILLWAY_FIRST_SEED", "0"))
CALLS_IN_A_RUN = 60


class Twins(OffloadTest):
    def check(self, seed: int) -> None:
        draw = random.Random(seed)
        dtype = torch.bfloat16 if seed % 2 else torch.float32
        offload = self.make_offload(
            host_budget=draw.choice(["1MiB", "2MiB", "16MiB"]),
            chunk_size=draw.choice(["4KiB", "16KiB"]),
            tile_size="16KiB" if seed // 2 % 2 else "128KiB",
            io_backend=draw.choice(["auto", "threads"]),
            spill_activations=by_chance(draw, 0.3),
        )
        runs = []
        for each in (offload, None):
            torch.manual_seed(seed)
            runs.append(Run(dtype, each, self.folder))
        names = []
        for index in range(CALLS_IN_A_RUN):
            call, choices = draw.choice(CALLS), draw.random()
            names.append(call.__name__)
            try:
                # Rounding to bf16 would magnify a difference in the last bit.
                if call is convert_and_back:
                    compare(*runs)
                for run in runs:
                    torch.manual_seed(seed * CALLS_IN_A_RUN + index)
                    call(run, random.Random(choices))
                # A comparison waits for all updates. Only fp32 is exact enough to leave some out.
                if dtype != torch.float32 or by_chance(draw):
                    compare(*runs)
            except Exception as error:
                error.add_note(f"It came in call {index}, at the end of {names[-8:]}.")
                raise
        compare(*runs)
        runs[0].kept.clear()
        runs[0].optimizer.step()
        self.assertTrue(all(map(is_offloaded, runs[0].parameters())))

    def test_no_seed_makes_them_differ(self) -> None:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", (self.folder / "store").as_uri(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            with self.subTest(seed=seed):
                self.check(seed)


if __name__ == "__main__":
    unittest.main()
