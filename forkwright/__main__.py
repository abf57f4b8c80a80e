from forkwright.cli import main

main()
