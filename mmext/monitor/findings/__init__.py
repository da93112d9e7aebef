"""Diagnoses, as pure functions of records. May import no other room of monitor."""
