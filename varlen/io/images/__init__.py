"""Scans and pictures: NIfTI, DICOM, TIFF and what Pillow opens."""
