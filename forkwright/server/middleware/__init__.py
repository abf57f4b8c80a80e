"""What a request passes before it reaches a route, and admission control for its sessions."""
