"""What the tests share. Everything is made and judged on the device under test."""
