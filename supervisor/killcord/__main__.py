from killcord.cli import main

main()
