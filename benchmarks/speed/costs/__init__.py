"""What kvferry promises besides bandwidth. Each program runs in fresh processes."""
