# Text to speech: the text, a random stretch of log-mel frames, and the waveform under those very frames.
# Samples: {"audio": a file or a waveform, "text": its transcript}
version: 1
fields:
  text:
    kind: text
    tokenizer: bytes
  mel:
    kind: audio
    key: audio
    sample_rate: 22050
    mel: {backend: torchaudio, n_mels: 80, n_fft: 1024, hop_length: 256, fmax: 8000}
    # The text stays whole: batch.steps("mel") tells which frames were kept. Leave length out to keep them all.
    length: {source: noise, policy: window, max: 128}
  waveform:
    kind: audio
    key: audio
    sample_rate: 22050
    follows: mel   # 256 samples for each frame
batching: {by: mel, batch_size: 16}
