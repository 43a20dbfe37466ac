"""The type of what `open_recording` gives."""

from varlen.io.audio.recordings import Recording

Clip = Recording
