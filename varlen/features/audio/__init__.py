"""From a waveform to what a speech model takes: log-mel frames, MFCC, or its own extractor's features."""
