"""Discrete Fourier transforms, as in `numpy.fft` and the Array API."""

from pullback.extend import register as _register
from pullback.fft.cosine import dct, dctn, idct, idctn
from pullback.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from pullback.fft.ops import family as family
from pullback.fft.transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "dct",
    "dctn",
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "idct",
    "idctn",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_register(family)
