"""The registered torch ops and their back ends."""
