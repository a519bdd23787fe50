"""Decides who runs where and when. No I/O and no clock: events and `now` go in."""
