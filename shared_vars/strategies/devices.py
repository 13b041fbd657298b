"""Device names as people write them, and logical CPUs for trying things out."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute


def split_cpu(count: int) -> list[str]:
    """Splits the CPU into logical devices and returns their names.

    Call it before TensorFlow runs anything. Later calls work if enough logical CPUs exist.
    The devices share the machine's cores, so they try out a program but do not speed it up.

    >>> split_cpu(2)
    ['/device:CPU:0', '/device:CPU:1']
    """
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"count must be an integer, not {count!r}.")
    if count < 1:
        raise ValueError(f"count must be 1 or more, not {count}.")
    cpu = tf.config.list_physical_devices("CPU")[0]
    existing = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    if existing < count:
        try:
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * count
            )
        except RuntimeError as error:
            raise RuntimeError(
                f"Cannot make {count} logical CPUs: TensorFlow has already started with "
                f"{existing}. Call split_cpu before creating any tensor, variable or strategy."
            ) from error
    return [f"/device:CPU:{index}" for index in range(count)]


def resolve(devices: Any) -> list[str]:
    """The full names of one device or several. Raises if one is missing or repeated.

    A physical device that is split into several logical ones stands for the first of them.
    """
    if isinstance(devices, (str, tf.config.LogicalDevice, tf.config.PhysicalDevice, tf.DeviceSpec)):
        devices = [devices]
    if not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list such as ['GPU:0', 'GPU:1'], not {devices!r}.")
    available = [tf.DeviceSpec.from_string(d.name) for d in tf.config.list_logical_devices()]
    resolved: list[str] = []
    for device in devices:
        name = _find(device, available)
        if name in resolved:
            raise ValueError(f"Device {device!r} is listed twice. Each replica needs its own.")
        resolved.append(name)
    if not resolved:
        raise ValueError("devices is empty. Pass None to use every GPU, or else every CPU.")
    return resolved


def warn_if_one_cpu(strategy: Any, advice: str) -> None:
    """For a strategy that has chosen its own devices. `advice` says how else to get replicas."""
    first = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    if distribute.replica_count(strategy) == 1 and first.device_type == "CPU":
        _warn_once_of_one_cpu(advice)


@functools.cache
def _warn_once_of_one_cpu(advice: str) -> None:
    warnings.warn(
        "TensorFlow found no GPU, so training runs on one CPU, with one replica. For a replica on "
        f"each NVIDIA GPU, run `pip install 'tensorflow[and-cuda]'`. {advice}",
        stacklevel=4,
    )


def _find(device: Any, available: list[Any]) -> str:
    wanted = _parse(device)
    if "physical_device:" in str(getattr(device, "name", device)):
        wanted = wanted.replace(device_index=_first_logical_index(wanted))
    job = None if wanted.job == "localhost" else wanted.job
    for spec in available:
        if (
            (spec.device_type, spec.device_index) == (wanted.device_type, wanted.device_index or 0)
            and job in (None, spec.job)
            and wanted.task in (None, spec.task or 0)
        ):
            return spec.to_string()
    names = ", ".join(spec.to_string() for spec in available)
    hint = " shared_vars.split_cpu(n) makes n logical CPUs." if wanted.device_type == "CPU" else ""
    raise ValueError(f"Device {device!r} does not exist. TensorFlow sees {names}.{hint}")


def _first_logical_index(physical: tf.DeviceSpec) -> int:
    """Logical devices are numbered without the hidden ones, and a split device has several."""
    kind, wanted = physical.device_type, physical.device_index or 0
    cards, visible = tf.config.list_physical_devices(kind), tf.config.get_visible_devices(kind)
    if wanted >= len(cards):
        raise ValueError(f"Physical device {kind}:{wanted} does not exist. There are {len(cards)}.")
    if cards[wanted] not in visible:
        raise ValueError(
            f"Physical device {kind}:{wanted} is hidden by tf.config.set_visible_devices."
        )
    earlier = [card for card in cards[:wanted] if card in visible]
    return sum(len(tf.config.get_logical_device_configuration(x) or [x]) for x in earlier)


def _parse(device: Any) -> Any:
    if isinstance(device, tf.DeviceSpec):
        return device
    name = getattr(device, "name", device)
    if not isinstance(name, str):
        raise TypeError(f"A device is a name such as 'GPU:0' or a LogicalDevice, not {device!r}.")
    try:
        spec = tf.DeviceSpec.from_string(name.strip().replace("physical_device:", "device:"))
    except ValueError as error:
        raise ValueError(f"{name!r} is not a device name. Write it like 'GPU:0'.") from error
    return spec.replace(device_type=spec.device_type and spec.device_type.upper())
