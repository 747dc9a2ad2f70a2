"""What an OpenAI-style request means, written once for every frontend."""
