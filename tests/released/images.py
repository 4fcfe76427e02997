"""The images of the released files. They come from a hash, so no library's random numbers can change them."""

import hashlib

import numpy as np

from kit import encode

TINTS = {"blue": (0, 0, 1), "green": (0, 1, 0), "red": (1, 0, 0)}


def tinted(name, key, strength):
    """A PNG file of 16x16 pixels of noise, `strength` grey levels brighter in the channel `name`."""
    noise = np.frombuffer(hashlib.shake_128(f"{name} {key}".encode()).digest(16 * 16 * 3), np.uint8)
    return encode((noise.reshape(16, 16, 3) // 2 + strength * np.array(TINTS[name])).astype(np.uint8))


def training_folders(folder):
    for name in TINTS:
        (folder / name).mkdir(parents=True)
        for number in range(60):
            (folder / name / f"{number:02}.png").write_bytes(tinted(name, number, 2 * number))
    return folder


def questions():
    """Faint tints and strong ones, so that both stages of the cascade answer."""
    return [tinted(name, "question", strength) for name in TINTS for strength in (0, 5, 10, 15, 30, 120)]
