"""What cfjax is compared with."""
