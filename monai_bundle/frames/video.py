"""Decoding MPEG-2, H.264 and HEVC with PyAV, which is optional.

The packets are indexed without decoding them. A frame is then decoded from the keyframe before it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.frames.encapsulation import FragmentReader
from monai_bundle.frames.pixels import MAX_FRAMES, MAX_PIXELS, check_image_size
from monai_bundle.frames.source import (
    DEFAULT_FRAME_RATE,
    MIN_FRAME_FRACTION,
    DecodedFrame,
    FrameSource,
    sample_evenly,
)

_MAX_SAMPLING_PACKETS = 3000  # decoded to sample a video of any length: 2 minutes at 25 Hz
_MAX_SAMPLING_GAP_SECONDS = 10
_PROBE_PACKETS = 8
_MAX_REORDERING_SECONDS = 1
_MAX_SD_HEIGHT = 576
_UNSPECIFIED_COLOUR_SPACE = 2  # ITU-T H.273 table 4
_PROGRESSIVE_FIELD_ORDER = 1


class _Packet(NamedTuple):
    frame_index: int | None
    """In presentation order. None if it is not shown."""
    start: int
    """The position of the packet from which decoding must start for this one."""


class VideoSource(FrameSource):
    """The frames of a video stream."""

    def __init__(self, file: FragmentReader) -> None:
        self._file = file
        with self._open_stream() as stream:
            self.frame_rate = float(stream.average_rate or DEFAULT_FRAME_RATE)
            self._packets, listed_count = _index_packets(stream), stream.frames
        if self._packets is None:
            with self._open_stream() as stream:
                self.frame_count = sum(1 for _ in _iter_packets(stream))
        else:
            indices = (packet.frame_index for packet in self._packets)
            self.frame_count = max((each + 1 for each in indices if each is not None), default=0)
            self.is_complete = listed_count == len(self._packets)
            if len(self._packets) < MIN_FRAME_FRACTION * listed_count:
                raise UnreadableImageError(
                    f"it ends after {len(self._packets):,} of its {listed_count:,} frames"
                )

    def sample_indices(self, max_count: int) -> list[int]:
        """Of a long video with frequent keyframes, only frames shortly after one are sampled."""
        if self._packets is None:
            return super().sample_indices(max_count)
        depths = [position - packet.start for position, packet in enumerate(self._packets)]
        max_depth = sorted(depths)[:_MAX_SAMPLING_PACKETS][-1]
        if max(depths) - max_depth > _MAX_SAMPLING_GAP_SECONDS * (self.frame_rate or 0):
            return super().sample_indices(max_count)
        indices = {
            packet.frame_index
            for packet, depth in zip(self._packets, depths, strict=True)
            if packet.frame_index is not None and depth <= max_depth
        }
        return sample_evenly(sorted(indices), max_count)

    def decode_frames(self, indices: Sequence[int]) -> Iterator[DecodedFrame]:
        remaining, is_damaged = set(indices), False
        with self._open_stream() as stream:
            for count, frame in enumerate(
                _decode_packets(stream, self._select_packets(stream, indices))
            ):
                # Later frames are predicted from a damaged one, up to the next keyframe.
                is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
                index = count if self._packets is None else frame.pts
                if index in remaining and not is_damaged:
                    yield DecodedFrame(index, _convert_to_rgb(frame), frame.interlaced_frame)
                remaining.discard(index)
                if not remaining:
                    return

    def _select_packets(self, stream: Any, indices: Sequence[int]) -> Iterator[Any]:
        """Yield the packets that `indices` need, with None for each gap and at the end."""
        if self._packets is None:
            yield from _iter_packets(stream)
            yield None
            return
        requested, is_needed = set(indices), np.zeros(len(self._packets) + 1, bool)
        for position, (frame_index, start) in enumerate(self._packets):
            if frame_index in requested:
                is_needed[start : position + 1] = True
        for position, packet in enumerate(_iter_packets(stream)):
            if is_needed[position]:
                packet.pts, packet.dts = self._packets[position].frame_index, None
                yield packet
                if not is_needed[position + 1]:
                    yield None

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        try:
            import av
        except ImportError as error:
            raise UnreadableImageError(
                "videos are not analysed, because Antrum's video extra is not installed"
            ) from error

        self._file.seek(0)
        options = {
            # Only plain containers: FFmpeg would also follow playlists to other files and hosts.
            "format_whitelist": "mpeg,mpegts,mpegvideo,mov,h264,hevc,avi,matroska",
            "fflags": "+genpts",
        }
        with av.open(self._file, "r", options=options) as container:
            if not container.streams.video:
                raise UnreadableImageError("its stream holds no video")
            stream = container.streams.video[0]
            check_image_size(stream.codec_context.width, stream.codec_context.height)
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield stream


def _iter_packets(stream: Any) -> Iterator[Any]:
    import av

    with suppress(av.InvalidDataError):  # the packets before the damage are usable
        for count, packet in enumerate(
            each for each in stream.container.demux(stream) if each.size
        ):
            if count == MAX_FRAMES:
                raise UnreadableImageError(f"its frames are over the limit of {MAX_FRAMES:,}")
            yield packet


def _decode_packets(stream: Any, packets: Iterator[Any]) -> Iterator[Any]:
    """Yield the decoded frames. None in `packets` drains and resets the decoder."""
    import av

    for packet in packets:
        with suppress(av.InvalidDataError):
            yield from stream.codec_context.decode(packet)
        if packet is None:
            stream.codec_context.flush_buffers()


def _index_packets(stream: Any) -> list[_Packet] | None:
    """Return the packets in decoding order, or None for a stream without timestamps."""
    times: list[tuple[int, int]] = []
    is_shown: list[bool] = []
    keyframes: list[int] = []
    probe_packets: list[Any] = []
    previous_dts = -math.inf
    for position, packet in enumerate(_iter_packets(stream)):
        if packet.pts is None or stream.container.format.name == "avi":  # FFmpeg invents AVI's
            return None
        # Timestamps start again where recordings were joined.
        recording, previous_pts = times[-1] if times else (0, packet.pts)
        dts = previous_dts if packet.dts is None else packet.dts
        recording += (
            dts < previous_dts
            or (previous_pts - packet.pts) * stream.time_base > _MAX_REORDERING_SECONDS
        )
        previous_dts = dts
        times.append((recording, packet.pts))
        if packet.is_keyframe:
            keyframes.append(position)
            probe_packets = []
        if len(probe_packets) < _PROBE_PACKETS:
            probe_packets.append(packet)
        is_shown.append(
            bool(keyframes) and times[-1] >= times[keyframes[0]] and not packet.is_discard
        )

    packets_per_frame, extra_keyframe_count = _probe_decoder(stream, probe_packets, len(keyframes))
    shown_positions = sorted(np.flatnonzero(is_shown).tolist(), key=times.__getitem__)
    ranks = {position: rank for rank, position in enumerate(shown_positions)}
    packets, keyframe_count = [], 0
    for position, time in enumerate(times):
        keyframe_count += keyframes[keyframe_count : keyframe_count + 1] == [position]
        if position not in ranks:
            packets.append(_Packet(None, 0))
            continue
        # In an open group, a frame that is shown before its keyframe needs the group before.
        is_leading = time < times[keyframes[keyframe_count - 1]]
        start = keyframes[max(keyframe_count - 1 - (is_leading or extra_keyframe_count), 0)]
        packets.append(_Packet(ranks[position] // packets_per_frame, start))
    return packets


def _probe_decoder(stream: Any, packets: list[Any], keyframe_count: int) -> tuple[int, int]:
    """Return the packets per frame, and how many earlier keyframes a keyframe depends on.

    `packets` start at the last keyframe. H.264 may store each field as a packet. With intra
    refresh, a keyframe only starts the refresh, and yields no frame by itself.
    """
    codec = stream.codec_context
    if codec.name == "mpeg2video":
        return 1, 0
    may_be_fields = codec.name == "h264" and codec.field_order > _PROGRESSIVE_FIELD_ORDER
    if not may_be_fields and keyframe_count < 2:
        return 1, 0
    packets = packets if may_be_fields else packets[:1]
    frames = list(_decode_packets(stream, iter([*packets, None])))
    has_fields = (
        may_be_fields and len(packets) == _PROBE_PACKETS and 0 < 2 * len(frames) <= len(packets)
    )
    return 1 + has_fields, int(not frames or frames[0].is_corrupt)


def _convert_to_rgb(frame: Any) -> np.ndarray:
    check_image_size(frame.width, frame.height)
    # By convention, untagged HD is BT.709. FFmpeg would assume BT.601.
    is_untagged_hd = frame.colorspace == _UNSPECIFIED_COLOUR_SPACE and frame.height > _MAX_SD_HEIGHT
    options = {"src_colorspace": "ITU709"} if is_untagged_hd else {}
    return np.ascontiguousarray(frame.to_ndarray(format="rgb24", **options), np.uint8)
