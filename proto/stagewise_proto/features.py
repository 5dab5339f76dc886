"""Names the additions to the protocol, so that hosts of different releases can work together.

A stage lists the features that it has in `StageInfo.features`, and a router uses one only on stages that list it.
The first release lists none.
"""

from enum import StrEnum


class Feature(StrEnum):
    """An addition to the protocol, which a stage may or may not have."""

    # The stage obeys `LoadRequest.kernel_check`, and reports the outcome in its replies to Load and Allocate.
    KERNEL_CHECK = "kernel_check"
    # The stage adds and verifies checksums, as `OpenRequest` asks. A link has them if both of its ends have this.
    CHECKSUMS = "checksums"
    # The stage reads `Adjustment.repeated_bits`.
    REPEATED_BITS = "repeated_bits"
    # The stage lists its ranks in `Pulse.ranks`. If there are several, its replies give each one's sizes.
    RANKS = "ranks"
    # The stage answers Cancel, obeys `LoadRequest.drafter`, and as the last stage answers `Step.guess_requests`.
    DRAFTING = "drafting"
    # The stage answers CheckTower and EncodeImage, obeys `LoadRequest.tower`, and reads a step's `image_rows` and
    # `rotary_positions`.
    IMAGES = "images"
    # The stage answers Fetch. After SIGTERM it sets `Pulse.is_leaving`, and obeys `Beat.is_needed`.
    HANDOVER = "handover"
