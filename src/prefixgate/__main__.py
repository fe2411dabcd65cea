from prefixgate.gateway.cli.main import main

main()
