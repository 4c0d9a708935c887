"""Modules: parameters and argument checks over the functional calls."""
