"""Measurements of hotloop beside the trainers that it is compared with."""
