"""Why an instance is not stored. C-STORE and STOW-RS answer with the same codes."""

from gateway.errors import GatewayError

SUCCESS, OUT_OF_RESOURCES, OTHER_STUDY = 0x0000, 0xA700, 0xA900
CANNOT_UNDERSTAND, PAST_A_LIMIT = 0xC000, 0xC001
# Within the ranges of PS3.4 table B.2-1.
STORAGE_STATUSES = {
    SUCCESS: "Stored durably, or recognised as one of OncoGate's own results",
    OUT_OF_RESOURCES: "Not stored, for lack of disk space or of the database; send it again",
    OTHER_STUDY: "Not of the study that the STOW-RS URL names, or fetched and not asked for",
    CANNOT_UNDERSTAND: "Unreadable, cut short, or without a study, series, class or instance UID",
    PAST_A_LIMIT: "Past one of the limits; sending it again will not help",
}


class Refused(GatewayError):
    """The message quotes nothing of the instance, and fits Error Comment's 64 characters."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def retryable(self) -> bool:
        return self.status == OUT_OF_RESOURCES


def past(limit: str) -> Refused:
    return Refused(PAST_A_LIMIT, f"Past dicom.limits.{limit}")
