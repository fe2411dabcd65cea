"""Several gateways under one core: choosing it, and reaching it safely."""
