"""spillway checkpoint, on the stored checkpoints of format version 1."""

import json
import shutil
import struct
import unittest
from pathlib import Path

from command import FAILED, VERSION_1, CommandTest


def tensors_in(path: Path) -> dict[str, tuple[str, bytes]]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    return {
        name: (entry["dtype"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


class Checkpoint(CommandTest):
    def setUp(self) -> None:
        super().setUp()
        shutil.copytree(VERSION_1, self.folder / "run")
        self.exact = self.folder / "run/exact"

    def test_inspect_lists_parts_and_tensors(self) -> None:
        found = self.json("checkpoint", "inspect", self.exact, "--tensors")
        self.assertEqual(found["parts"], ["model", "optimizer"])
        for file in found["files"]:
            listed = {tensor["name"] for tensor in file["tensors"]}
            self.assertEqual(listed, tensors_in(self.exact / file["name"]).keys())
        self.assertIn("model.masters", self.call("checkpoint", "inspect", self.exact).stdout)
        self.assertIn("the newest one in it is", self.refusal("checkpoint", "inspect", "run"))

    def test_damage_fails_a_verify_and_an_export(self) -> None:
        self.assertTrue(self.json("checkpoint", "verify", self.exact)["whole"])
        file = self.exact / "model.safetensors"
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        (fault,) = self.json("checkpoint", "verify", self.exact, status=FAILED)["faults"]
        self.assertRegex(fault, "model.safetensors: tensor .w2. fails its checksum")
        self.call("checkpoint", "export", self.exact, "-o", "out", status=FAILED)
        self.assertFalse((self.folder / "out").exists())
        file.write_bytes(data[:-1])
        self.assertIn(
            "cut off", self.call("checkpoint", "verify", self.exact, status=FAILED).stderr
        )

    def test_an_export_has_the_weights_or_their_masters(self) -> None:
        for name, low_format, shift in (("exact", "h", 0), ("compact", "b", 8)):
            saved = self.folder / "run" / name
            weights = tensors_in(saved / "model.safetensors")
            self.call("checkpoint", "export", saved, "-o", "as-is.safetensors")
            self.assertEqual(
                tensors_in(self.folder / "as-is.safetensors"),
                weights | tensors_in(saved / "model.frozen.safetensors"),
            )
            self.call("checkpoint", "export", saved, "-o", "wide", "--dtype=fp32")
            wide = tensors_in(self.folder / "wide/model.safetensors")
            masters = tensors_in(saved / "model.masters.safetensors")
            halves = zip(
                struct.iter_unpack("H", weights["w0"][1]),
                struct.iter_unpack(low_format, masters["w0"][1]),
                strict=True,
            )
            joined = b"".join(
                struct.pack("I", (hi << 16) + (lo << shift)) for (hi,), (lo,) in halves
            )
            self.assertEqual(wide["w0"], ("F32", joined))
            self.assertEqual([wide["w1"], wide["w2"]], [masters["w1"], weights["w2"]])

    def test_an_export_needs_weights_and_another_folder(self) -> None:
        export = ("checkpoint", "export", self.exact, "-o")
        self.assertIn("[model, optimizer]", self.refusal(*export, "out", "--part=ema"))
        self.assertIn("no weights", self.refusal(*export, "out", "--part=optimizer"))
        for output in (self.exact, self.exact / "model.safetensors"):
            self.assertIn("within the checkpoint", self.refusal(*export, output))


if __name__ == "__main__":
    unittest.main()
